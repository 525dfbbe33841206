"""Linear layers of float32 tensors on the float16 tensor cores, with float32's accuracy and range.

A first kernel scales each row of x and of the weights by a power of four, so that its largest magnitude lies in
[2**13, 2**15), and splits each value into float16 parts: `high + low / 2**11`, which is within one float32 ulp. The
GEMM sums the three products that involve a high part. Where TF32 is allowed the high parts suffice, since float16 has
TF32's precision.

A value below 2**-14 after scaling loses bits. The GEMM recomputes in float32 each output whose magnitude is so small
that those bits could change its rounding, and each output of a row that holds an infinity.
"""
