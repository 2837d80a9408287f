"""The benchmarks behind docs/performance.md. `./dev bench` runs them through run.py.

harness/ starts jobs, takes samples and writes the figures. Every other folder is one benchmark,
with the programs that its ranks run and the Python that reports on them. Ranks written in Python
are started from the repository's root, as `python -m bench.FOLDER.MODULE`.
"""
