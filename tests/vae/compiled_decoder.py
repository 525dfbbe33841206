"""The check that an accelerated decoder compiles without a graph break."""

import torch

from avkernels import accelerate
from tests.assertions import assert_relative_error_within


def assert_decoder_compiles_to_one_graph(vae, run_decode, tolerance):
    expected, graphs = run_decode(), []
    accelerate(vae)
    torch.compiler.reset()
    vae.decoder.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    assert_relative_error_within(run_decode(), expected, tolerance)
    assert len(graphs) == 1 and "avkernels" in graphs[0]
