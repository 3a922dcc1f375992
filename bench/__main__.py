"""Every benchmark in turn, or those named: `python -m bench library gateway`."""

import os
import platform
import subprocess
import sys

BENCHMARKS = [
    "library",
    "contention",
    "scale",
    "middleware",
    "frameworks",
    "floor",
    "redis_store",
    "gateway",
    "decide",
    "noisy_neighbour",
    "metrics",
    "simulate",
    "client",
]

print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
failed = []
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"bench.{name}"]).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
