"""Mixed traffic on both stores while workers and Redis are killed and frozen, then an audit of the ledger."""

import argparse
import resource
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from tests.soak import ledger
from tests.soak.audit import LEAST_TO_LEVEL_S, Audit
from tests.soak.rig import Rig
from tests.support.redis_servers import RedisServer

SHOWN = 5


def soak(folder, seconds):
    interrupted = threading.Event()
    # Records are as durable as Redis is told to make them.
    with RedisServer("appendonly yes", "appendfsync always") as redis, ThreadPoolExecutor() as pool:
        rigs = [Rig(folder / "embedded"), Rig(folder / "redis", redis)]
        runs = [pool.submit(rig.run, seconds, interrupted) for rig in rigs]
        try:
            wait(runs, return_when=FIRST_EXCEPTION)
        finally:
            interrupted.set()
        for run in runs:
            run.result()


def report(path):
    """Whether the ledger passed."""
    audit = Audit(ledger.read(path))
    answers = Counter(call.answer or "cut short" for call in audit.calls)
    faults = Counter(f"{fault.action} {'Redis' if fault.worker is None else 'worker'}" for fault in audit.faults)
    print(f"\n{path.parent.name}: {len(audit.calls)} calls {dict(answers)}, faults {dict(faults)}")
    if audit.can_judge_growth:
        for gauge, peaks in audit.peaks():
            print(f"        {gauge.name}, peak KiB in each third: {[peak >> 10 for peak in peaks]}")
    else:
        print(f"        growth is not judged in under {LEAST_TO_LEVEL_S} s")
    findings = audit.findings()
    for promise, lines in findings.items():
        print(f"  FAIL  {promise}: {len(lines)} findings" if lines else f"  ok    {promise}")
        for line in lines[:SHOWN]:
            print(f"          {line}")
    return not any(findings.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    folder, began = Path(tempfile.mkdtemp(prefix="caudal-soak-")), time.monotonic()
    print(f"Soaking for {minutes:g} minutes. If it fails, the ledgers stay in {folder}", flush=True)
    soak(folder, minutes * 60)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"It used {sum(use.ru_utime + use.ru_stime for use in usages) / (time.monotonic() - began):.2f} cores.")
    passed = [report(folder / store / "ledger.jsonl") for store in ("embedded", "redis")]
    if not all(passed):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
