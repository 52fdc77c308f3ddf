"""`python -m benchmarks gpu`: check lmkit on this machine's GPUs, time it beside transformers, and write a report.

The command's own process imports no torch. It hands each part to a worker process, which it can kill.
"""
