"""The columns of hipblaslt-bench's output, which the tuning and override files share."""

import re

HEADER = re.compile(r"transA, ?(?:\w+, ?)*transB\b|transB, ?(?:\w+, ?)*transA\b")
TUNING_FILE = re.compile(r"(?<!\w )Git Version: *(\S*)")  # The first line of such a file.

# Optional columns that change how a solution is launched, and the name of each as a setting.
LAUNCH_ARGUMENTS = {"splitk": "splitK", "wgm": "wgm"}
INDEX_COLUMNS = ("solution_index", "soulution_index")  # ROCm 6.4 misspells it.

# A result is wrong above this relative error or share of wrong elements, as in aiter's tuner.
MOST_ERROR = 0.05

# ROCm 6.4 writes and reads these 37 fields by position, with no header.
TUNING_FILE_COLUMNS = (
    *("transA", "transB", "grouped_gemm", "batch_count", "m", "n", "k", "alpha", "lda", "stride_a"),
    *("beta", "ldb", "stride_b", "ldc", "stride_c", "ldd", "stride_d", "a_type", "b_type"),
    *("c_type", "d_type", "compute_type", "scaleA", "scaleB", "scaleC", "scaleD", "amaxD"),
    *("activation_type", "bias_vector", "bias_type", "rotating_buffer", "hipblaslt-Gflops"),
    *("hipblaslt-GB/s", "us", "solution_index", "gcnArchName", "CUs"),
)
# hipBLASLt matches a call to a row of the override file by these alone. Strides and the epilogue
# are not among them, so one row meets every call of that size and those types.
OVERRIDE_KEY = (
    *("transA", "transB", "batch_count", "m", "n", "k"),
    *("a_type", "b_type", "c_type", "compute_type"),
)
