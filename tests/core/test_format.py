"""Format 1, byte for byte. If one of these has to change, so does the format's number, with a migration."""

import lmdb
import pytest

POLICY = """
[limits.monthly]
rate = "600/month"
per = "client"
[jobs.export]
running = 5
per = "client"
phases = [{ name = "run", within = "1h" }]
"""
FOR_EVER = (2**53 - 1).to_bytes(8)
MONTH_END, JOB_DEADLINE = (1_801_440_000_000_000).to_bytes(8), (1_800_003_600_000_000).to_bytes(8)
RECORDS = {
    b"\x00format": b"1",
    b"\xffclient=acme": FOR_EVER + b'{"grants":{"monthly":{"ceiling":700}}}',
    b"\x01monthly/f1mo\xffclient=acme": FOR_EVER + b"\x95\xcf" + MONTH_END + b"\x00\x07\x00\x00",
    b"job\xffid=j": FOR_EVER
    + b'{"id":"j","kind":"export","subject":{"client":"acme"},"holder":"aA==","phases_us":{"run":3600000000},'
    b'"phase":"run","started_us":1800000000000000,"deadline_us":1800003600000000,"keep_for_us":1000000,'
    b'"slots":{"client":"acme"},"data":[1]}',
    b"\x02export/slots\xffclient=acme": (1).to_bytes(8),
    b"\x03export/slots\xffclient=acme\xfeh": JOB_DEADLINE,
    b"\x04export/slots\xffclient=acme\xfe" + JOB_DEADLINE + b"h": b"",
}


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


def test_a_record_file_in_format_1_opens_whole(limiter_for, tmp_path):
    limiter_for(POLICY).close()
    [folder] = (tmp_path / "store").iterdir()
    for file in folder.iterdir():
        file.unlink()
    with (
        lmdb.open(str(folder / "records.mdb"), subdir=False, lib_version=0) as env,
        env.begin(write=True) as writing,
    ):
        writing.cursor().putmulti(RECORDS.items())

    limiter = limiter_for(POLICY)

    usage = limiter.usage(client="acme")
    assert (usage["monthly"].used, usage["monthly"].ceiling, usage["export"].used) == (7, 700, 1)
    assert (limiter.jobs.finish("j").data, limiter.usage(client="acme")["export"].used) == ([1], 0)
