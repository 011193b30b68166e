import threading

from hva.drivers.call_hooks import CrashRecord


def test_a_call_that_hangs_is_still_named_after_another_thread_has_made_its_own():
    crash_record = CrashRecord()
    crash_record.write(b"hipMemMap")
    other = threading.Thread(target=lambda: (crash_record.write(b"hipFree"), crash_record.write(b"")))
    other.start()
    other.join()
    assert crash_record.read() == "hipMemMap"
    crash_record.write(b"")
    assert crash_record.read() == ""
