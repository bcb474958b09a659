"""Each way in which a job can end."""

from importlib.metadata import version

from scenario import Expected, Scenario


def failing(name, script, expected, codes=(1,), **options):
    return Scenario(name, script, (expected,), codes=codes, timeout=60, **options)


SCENARIOS = [
    failing(
        "an exception in a helper",
        """
        def label(step):
            return {}[step]  # CAUSE
        train(30)
        label("cat")
        """,
        Expected("crash", "exception", says="raised KeyError after step 30: 'cat'"),
    ),
    failing(
        "an exception deep in a library, with another library's excepthook",
        """
        sys.excepthook = lambda *args: print("their hook ran", file=sys.stderr)
        train(3)
        model(torch.ones(5))  # CAUSE
        """,
        Expected("crash", "exception", says="torch/nn/modules/linear.py"),
        prints="their hook ran",
    ),
    failing(
        "an exception before the first step",
        """
        int("many")  # CAUSE
        """,
        Expected("crash", "exception", says="before its first step"),
    ),
    failing(
        "an exception with a secret in it",
        """
        train(2)
        raise ValueError("hunter" + "2")  # CAUSE
        """,
        Expected("crash", "exception", says="raised ValueError after step 2."),
        settings={"OTEL_TORCH_REDACT": 1},
    ),
    failing(
        "sys.exit",
        """
        def check():
            sys.exit(3)  # CAUSE
        train(2)
        check()
        """,
        Expected("crash", "exception", says="exited with code 3 after step 2"),
        codes=(3,),
    ),
    failing(
        "sys.exit in a handler",
        """
        train(2)
        try:
            1 / 0  # CAUSE
        except Exception:
            sys.exit(1)
        """,
        Expected("crash", "exception", says="ZeroDivisionError"),
    ),
    failing(
        "raise SystemExit",
        """
        train(2)
        raise SystemExit(4)
        """,
        Expected("crash", "exception", line=None, says="exited with code 4 after step 2"),
        codes=(4,),
    ),
    failing(
        "os._exit",
        """
        train(2)
        os._exit(5)  # CAUSE
        """,
        Expected("crash", "exception", says="exited with code 5"),
        codes=(5,),
    ),
    Scenario("os._exit(0)", "train(2)\nos._exit(0)"),
    Scenario("sys.exit(0)", "train(2)\nsys.exit()"),
    Scenario(
        "a sys.exit that is caught",
        """
        train(2)
        try:
            sys.exit(2)
        except SystemExit:
            train()
        """,
    ),
    failing(
        "Ctrl-C",
        """
        train(2)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        time.sleep(30)  # CAUSE
        """,
        Expected("crash", "exception", says="Ctrl-C"),
        codes=(1,) if version("torch").startswith("2.8.") else (-2,),  # As without the plugin.
    ),
    failing(
        "an exception in the thread that trains",
        """
        def work():
            train(3)
            raise OSError("disk")  # CAUSE
        thread = threading.Thread(target=work, name="trainer")
        thread.start()
        thread.join()
        """,
        Expected("crash", "exception", says="in its thread `trainer`"),
        codes=(0,),
        prints="Exception in thread trainer",
    ),
    Scenario(
        "an exception in a side thread",
        """
        thread = threading.Thread(target=lambda: 1 / 0, name="logger")
        thread.start()
        thread.join()
        train(3)
        """,
    ),
    failing(
        "an exception in a loader's worker",
        """
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 9
            def __getitem__(self, index):
                return {0: 0, 1: 1}[index]  # CAUSE
        for _ in torch.utils.data.DataLoader(Samples(), num_workers=1):
            train()
        """,
        Expected("crash", "exception", says="raised KeyError after step 2: 2."),
    ),
    failing(
        "an exception in multiprocessing.Process",
        """
        def work():
            train(3)
            raise OSError("disk")  # CAUSE
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        """,
        Expected("crash", "exception", says="OSError"),
        codes=(0,),
    ),
    *(
        failing(
            f"{name} under torch.multiprocessing",
            f"""
            def work(index):
                dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=index, world_size=2)
                for step in range(20):
                    train(1, 0.05)
                    if (index, step) == (1, 10):
                        {death}  # CAUSE
                    dist.barrier()
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
            """,
            expected,
        )
        for name, death, expected in (
            ("an exception", "[][0]", Expected("crash", "exception", (1,), says="IndexError")),
            ("a segfault", "ctypes.string_at(0)", Expected("crash", "killed", (1,), line=None, says="SIGSEGV")),
        )
    ),
    *(
        failing(
            f"{name} with nobody to see it",
            f"""
            train(12)
            threading.Timer(1.5, os.kill, [os.getpid(), signal.{name}]).start()
            time.sleep(30)  # CAUSE
            """,
            Expected("crash", "killed", says="died without a word after step 12"),
            codes=(-number,),
        )
        for name, number in (("SIGKILL", 9), ("SIGTERM", 15), ("SIGSEGV", 11))
    ),
    failing(
        "an allocation that is too large",
        """
        train(2)
        torch.empty(2**60, dtype=torch.uint8)  # CAUSE
        """,
        Expected("crash", "out_of_memory"),
    ),
    failing(
        "one rank of three is killed, with no launcher",
        """
        train(10, 0.05)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(10)
        """,
        Expected("crash", "killed", (1,), line=None, says="That took down ranks 0, 2"),
        codes=(-9, 1),
        ranks=3,
    ),
    failing(
        "one rank of three raises, and is the last to exit",
        """
        import atexit
        train(5)
        if rank == 2:
            atexit.register(time.sleep, 2)
            dist.destroy_process_group()
            del model
            raise ValueError("bad batch")  # CAUSE
        train(5)
        """,
        Expected("crash", "exception", (2,)),
        ranks=3,
    ),
    failing(
        "every rank makes the same mistake",
        """
        train(5)
        time.sleep(rank)
        raise ValueError("bad setting")  # CAUSE
        """,
        Expected("crash", "exception", (0, 1), says="Ranks 0-1 raised ValueError"),
        ranks=2,
    ),
    failing(
        "one rank runs out of data and leaves",
        "train(5 if rank == 1 else 6)",
        Expected("crash", ranks=(1,), line=None, says="Rank 1 ended after step 5"),
        codes=(0, 1),
        ranks=2,
    ),
    failing(
        "an error that a timeout in the clean-up hides",
        """
        try:
            train(4)
            if rank == 1:
                open("no-such-folder/metrics.csv", "a")  # CAUSE
            train()
        finally:
            dist.barrier()
        """,
        Expected("crash", "exception", (1,), says="FileNotFoundError"),
        ranks=2,
        settings={"GROUP_TIMEOUT": 5},
        may_find=("stall",),
    ),
]
