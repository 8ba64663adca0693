"""The shortcuts in guest/kernel/streams.py lose nothing: not in a cell, and not at a shutdown."""

import gzip

CELL = """
import atexit, gzip, json
atexit.register(lambda: open("handler", "w").write("ran"))
unclosed = open("unclosed", "w")
unclosed.write("flushed")
packed = gzip.open("held.gz", "wt")
packed.write("closed")
json.held = open("held", "w")
json.held.write("flushed")
"""


def test_exit_handlers_run_and_open_files_are_flushed(start, project):
    kernel = start()
    kernel.value(CELL)
    kernel.stop(now=False)
    assert (project / "handler").read_text() == "ran"
    assert (project / "unclosed").read_text() == "flushed"
    assert (project / "held").read_text() == "flushed"
    assert gzip.decompress((project / "held.gz").read_bytes()) == b"closed"


def test_output_is_complete_and_in_order_however_it_was_written(kernel):
    cell = """
import multiprocessing, sys, threading
print("main", flush=True)
(thread := threading.Thread(target=print, args=["thread"])).start(); thread.join(); sys.stdout.flush()
(child := multiprocessing.get_context("fork").Process(target=print, args=["child"])).start(); child.join()
__import__("time").sleep(1)
sys.stdout.writelines(["last", "\\n"])
"""
    for _ in range(2):
        assert kernel.run(cell).stdout == "main\nthread\nchild\nlast\n"
