"""A check fails for work that it starts and doesn't wait for."""

import pytest

from support.cli import Hva

SITE = """
    import asyncio, http.server, subprocess, sys, threading
    from concurrent.futures import Future, ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool
    from functools import partial
    from hva import check
    from hva.kit.outcomes import NotCovered
    from hva.kit.trial import Trial

    case = partial(check, category="site/x")
    POOL, KEPT = ThreadPoolExecutor(1), []

    def late(trial, then):
        "What it returns goes on only once the check's body has ended."
        over = threading.Event()
        trial.defer(over.set)
        return lambda: over.wait() and then()

    def broken():
        assert False, "broken"

    async def broken_later():
        broken()

    def unseen():
        raise NotCovered("it needs root")

    @case()
    def fail_thread(trial: Trial):
        threading.Thread(target=late(trial, broken)).start()

    @case()
    def fail_daemon(trial: Trial):
        threading.Thread(target=late(trial, broken), daemon=True).start()

    @case()
    def fail_thread_of_a_thread(trial: Trial):
        threading.Thread(target=late(trial, threading.Timer(0.05, broken).start)).start()

    @case()
    def fail_exit(trial: Trial):
        threading.Thread(target=late(trial, partial(sys.exit, "broken"))).start()

    @case()
    def fail_future():
        with ThreadPoolExecutor() as pool:
            pool.submit(broken)

    @case()
    def fail_late_future(trial: Trial):
        POOL.submit(late(trial, broken))

    @case()
    def fail_task():
        async def main():
            asyncio.ensure_future(broken_later())
            await asyncio.sleep(0)
        asyncio.run(main())

    @case()
    def unawaited_dropped():
        broken_later()

    @case()
    def unawaited_kept():
        KEPT.append(broken_later())

    @case()
    def fail_daemon_of_another_module(trial: Trial):
        helper = {}
        exec(compile("def run(go): go()", "helper.py", "exec"), helper)
        threading.Thread(target=helper["run"], args=[late(trial, broken)], daemon=True).start()

    @case()
    def fail_daemon_of_a_library():
        threading.Thread(target=subprocess.check_call, args=[["sh", "-c", "exit 1", "broken"]], daemon=True).start()

    @case()
    def fail_task_that_is_kept():
        async def main():
            KEPT.append(asyncio.ensure_future(broken_later()))
            await asyncio.sleep(0)
        asyncio.run(main())

    @case()
    def fail_in_multiprocessings_pool():
        pool = ThreadPool(1)
        pool.apply_async(broken)
        pool.close(), pool.join()

    async def verify():
        await asyncio.Event().wait()

    async def start_verifying():
        KEPT.append(asyncio.ensure_future(verify()))
        await asyncio.sleep(0)

    @case()
    def dropped_at_the_loops_end():
        asyncio.run(start_verifying())

    @case()
    def dropped_on_a_loop_that_stays():
        asyncio.new_event_loop().run_until_complete(start_verifying())

    @case()
    def pass_with_a_task_that_it_cancels_and_a_future_of_its_own():
        async def main():
            await start_verifying()
            KEPT.pop().cancel()
        asyncio.run(main())
        KEPT.append(Future())
        with ThreadPool(1) as pool:
            assert pool.map(abs, [-1]) == [1]

    @case(timeout_s=5)
    def endless():
        threading.Thread(target=threading.Event().wait, name="forever").start()

    @case()
    def na_in_a_thread(trial: Trial):
        threading.Thread(target=late(trial, unseen)).start()

    @case()
    def pass_thread(trial: Trial):
        threading.Thread(target=late(trial, sys.exit)).start()

    @case()
    def pass_with_an_idle_pool_and_an_error_that_it_asked_for():
        assert POOL.submit(broken).exception()
        assert list(POOL.map(abs, [-1])) == [1]

    @case()
    def pass_with_a_librarys_daemon():
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()

    @case()
    def pass_awaited():
        async def main():
            await asyncio.gather(broken_later(), asyncio.to_thread(broken), return_exceptions=True)
        asyncio.run(main())
"""


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return Hva(tmp_path_factory.mktemp("strays")).site(SITE, "--set", "rerun_failed=false").checks


@pytest.mark.parametrize(
    ("prefix", "count", "status", "reason"),
    [
        ("dropped_", 2, "fail", "'verify' was never awaited"),
        ("fail_", 11, "fail", "broken"),
        ("unawaited_", 2, "fail", "'broken_later' was never awaited"),
        ("endless", 1, "fail", "its thread forever still runs"),
        ("na_", 1, "na", "it needs root"),
        ("pass_", 5, "pass", ""),
    ],
)
def test_the_result_is_that_of_all_its_work(checks, prefix, count, status, reason):
    entries = [entry for name, entry in checks.items() if name.startswith(prefix)]
    assert [(each["status"], reason in (each["reason"] or "")) for each in entries] == [(status, True)] * count, entries
