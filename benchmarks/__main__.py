"""`python -m benchmarks`"""

import sys

if sys.argv[1:2] == ["gpu"]:  # it has its own options, and needs none of the other benchmarks' imports
    from benchmarks.gpu.command import main as check_gpu

    sys.exit(check_gpu(sys.argv[2:]))

from benchmarks.runner import main

main()
