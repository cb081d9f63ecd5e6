from dlmjax.cli.interrupts import exit_on_interrupt


def main() -> None:
    # Ctrl-C can also be lost while the commands are imported.
    with exit_on_interrupt():
        from dlmjax.cli.main import main as run
    run()


if __name__ == "__main__":
    main()
