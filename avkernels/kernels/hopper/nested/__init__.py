"""The passes around a nested Winograd conv behind a norm: F(6,3) along a spatial axis, and F(2,3) along time.

| kernel | reads | writes |
|---|---|---|
| `filters` | the weights and the norm's vectors | fp16 filters U, and the scales |
| `inputs` | x and its cache, before the norm | fp16 operands V |
| `point_gemm`, a package of its own | U and V | fp16 sums M, already transformed back along time |
| `outputs` | M and the residual | y, and the sums for a GroupNorm of y |

Here rows are the transformed axis, be that H or W, and six rows make a line. A frame group is a pair of frames, or one
frame if the filter has depth 1. A segment is one line of one frame group of one clip, and a slab is a run of segments.
Its positions go along each segment in turn, with one column of padding at each end. `tile_inputs` and
`tile_outputs` transform the other spatial axis too; there four rows make a line.
"""
