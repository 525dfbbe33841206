"""The matrix products of nested Winograd, one for each point of its spatial transform, on fp16 operands.

| tensor | order |
|---|---|
| operands V | position, point, product, input channel |
| filters U | point, column tile, product, stage of input channels, tap, column, channel; swizzled |
| sums M | point, frame, position, output channel |

M at a position sums V at that position and the next `taps - 1`, each times its own filter. With depth 3 the products
are n, m, p and q of F(2,3) along time, and the frames are m + n + p and m - n + q.
"""
