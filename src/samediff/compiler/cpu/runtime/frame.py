"""The frame: a table of int64 that one run shares between Python, its driver and its kernels.

These cells come first. The driver's own follow the arguments.
"""

(
    STATUS,
    THREAD_COUNT,
    POOL_ADDRESS,
    PYTHON_STATE,  # the calling thread's, while the GIL is released
    CALLBACK,  # the Python object that serves requests
    REQUEST,
    DETAIL,
    AMOUNT,
    WORK_DONE,  # since the clock was last read
    CHECK_TIME,  # in milliseconds, of the last check for signals; 0 until the clock is read
    IS_TRACING,
    RUN_NUMBER,
    DRIVER,
    HEAP_NEXT,
    HEAP_END,
    FIRST_ARRAY,  # the cell from which the addresses of the run's arrays are written
) = range(16)

# The arguments of the kernel in progress.
ARGUMENTS = 16

# Values of STATUS, beyond 0.
FAILED = 1  # a size or an index is wrong
RAISED = 2  # a Python exception is pending
UNUSUAL_SIZES = 3  # the program assumes something of its sizes that is not so

# Values of REQUEST.
GROW = 0  # the slot at cell DETAIL needs AMOUNT bytes
HOST_STEP = 1  # number DETAIL is due
KERNEL_DONE = 2  # number DETAIL, when tracing
GROW_HEAP = 3  # by AMOUNT bytes at least
STRAY_ACCESS = 4  # kernel number DETAIL has left its buffers, in the checking mode
CHECK = 5  # whether the run is to stop
