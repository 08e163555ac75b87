import gc


def main() -> None:
    # Imports leave next to no garbage, and looking for it would be a twelfth of start-up.
    gc.disable()
    from ce_gateway.cli import main as cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
