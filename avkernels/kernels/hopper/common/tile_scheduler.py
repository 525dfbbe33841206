"""Static scheduling of work tiles over a persistent grid: cluster c of n takes tiles c, c + n, c + 2n and so on."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from avkernels.kernels.hopper.common.arithmetic import select_value


def count_persistent_ctas(tile_count: Any, multiprocessors: Any, cluster_size: int = 1) -> Int32:
    """In a launcher: one CTA per multiprocessor, or fewer if there are fewer tiles."""
    return cutlass.min(Int32(tile_count), Int32(multiprocessors // cluster_size)) * cluster_size


def get_work_range(tile_count: Any, cluster_size: int = 1) -> tuple[Int32, Int32, Int32]:
    """Return the start, stop and step of this cluster's tiles, for `cutlass.range`."""
    return cute.arch.block_idx()[0] // cluster_size, Int32(tile_count), cute.arch.grid_dim()[0] // cluster_size


class TileSchedulerParams(NamedTuple):
    """Load balancing of two tile costs: full tiles are assigned round-robin, and then the cheaper partial tiles.

    Clusters that received one full tile fewer take partial tiles first.
    """

    cluster_count: Int32
    full_rounds: Int32  # in which every cluster gets a full tile
    remainder: Int32  # full tiles after those rounds
    partial_tile_count: Int32
    partials_per_full: Int32  # the ratio of the two costs

    def get_work_tile(self, iteration: Int32, cluster_size: int) -> tuple[Boolean, Int32]:
        """Return whether this iteration's tile is a full one, and its index among the tiles of its kind.

        A cluster is finished once the index of a partial tile reaches `partial_tile_count`.
        """
        cluster, full_count, skipped, rank = self._get_cluster_assignment(cluster_size)
        partial_round = iteration - full_count + skipped
        partial = rank + partial_round * self.cluster_count
        partial -= cutlass.min(partial_round, self.partials_per_full) * self.remainder
        is_full = iteration < full_count
        return is_full, select_value(is_full, cluster + iteration * self.cluster_count, partial)

    def _get_cluster_assignment(self, cluster_size: int) -> tuple[Int32, Int32, Int32, Int32]:
        """Return (cluster_index, full_tile_count, skipped_partial_rounds, partial_tile_rank) for this cluster."""
        cluster = cute.arch.block_idx()[0] >> cluster_size.bit_length() - 1
        has_extra = Int32(cluster < self.remainder)
        rank = cluster - self.remainder + has_extra * self.cluster_count
        return cluster, self.full_rounds + has_extra, has_extra * self.partials_per_full, rank


def make_scheduler_params(
    full_tile_count: Int32, partial_tile_count: Int32, partials_per_full: Int32, max_clusters: Int32
) -> TileSchedulerParams:
    """In a launcher."""
    clusters = cutlass.min(full_tile_count + partial_tile_count, max_clusters)
    rounds, remainder = full_tile_count // clusters, full_tile_count % clusters
    return TileSchedulerParams(clusters, rounds, remainder, partial_tile_count, partials_per_full)
