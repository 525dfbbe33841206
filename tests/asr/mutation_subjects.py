import functools

from tests.asr import models
from tests.asr.fused_encoders import FEED_FORWARD_MODULES, FUSED_ENCODERS, LAYER_FAMILIES, STACKS
from tests.integrations.subject import Subject


def make_subject(family):
    def forward(module, x):
        return family.call(module, x, models.valid_frames())

    return Subject(
        family.build, lambda module: forward(module, models.make_features()), 1e-4, 99, forward, models.make_features
    )


SUBJECTS = {name: make_subject(family) for name, family in models.CONV_MODULES.items()} | {
    "wav2vec2-bert-gelu": make_subject(
        models.CONV_MODULES["wav2vec2-bert"]._replace(
            build=lambda: models.build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", hidden_act="gelu")
        )
    )
}
# Nemotron's own cache does not support vmap, so test_streaming.py tests the derivatives.
SUBJECTS |= {name: make_subject(family)._replace(forward=None) for name, family in models.STREAMS.items()}
SUBJECTS |= {f"{name}-feed-forward": make_subject(family) for name, family in FEED_FORWARD_MODULES.items()}
# Two layers where the second can replay the first. With hidden states, the original method calls the fused layers.
SUBJECTS |= {
    f"{name}-encoder": make_subject(
        family._replace(build=functools.partial(family.build, 1 + (name in STACKS)))
    )._replace(
        skipped_blocks=() if name in ("parakeet", "nemo") else ("FeedForward", "SubsamplingConv2D", "ConvolutionModule")
    )
    for name, family in FUSED_ENCODERS.items()
}
# The feed-forward modules run the same code alone. Some families share their code with another.
SUBJECTS |= {
    f"{name}-layer": make_subject(family._replace(build=functools.partial(family.build, 1)))._replace(
        skipped_blocks=("FeedForward", "MLP", "ConformerConvModule", "ConvolutionModule"),
        max_depth=2
        if name in ("granite-plus", "granite5-subsampling") or name.endswith(("-first", "-pre-norm"))
        else 99,
    )
    for name, family in LAYER_FAMILIES.items()
    if name != "gemma4"
}
SUBJECTS["parakeet-hidden-states"] = SUBJECTS["parakeet-encoder"]._replace(
    build=functools.partial(FUSED_ENCODERS["parakeet"].build, 1, output_hidden_states=True), max_depth=3, forward=None
)
SUBJECTS["nemotron-hidden-states"] = SUBJECTS["nemotron-encoder"]._replace(
    build=functools.partial(FUSED_ENCODERS["nemotron"].build, 1, output_hidden_states=True), max_depth=2, forward=None
)
SUBJECTS["wav2vec2-bert-relative"] = SUBJECTS["wav2vec2-bert-encoder"]._replace(
    build=functools.partial(FUSED_ENCODERS["wav2vec2-bert"].build, 1, position_embeddings_type="relative"), forward=None
)


def build_hooked_seamless():
    """A hook on a layer makes the original method call the fused layers."""
    model = FUSED_ENCODERS["seamless-v2"].build(1)
    model.layers[0].register_forward_hook(lambda *arguments: None)
    return model


SUBJECTS["seamless-v2-hooked"] = SUBJECTS["seamless-v2-encoder"]._replace(
    build=build_hooked_seamless, max_depth=2, forward=None
)
