"""`python -m keyrow`, which is also how torchrun starts it."""

from keyrow.cli import main

if __name__ == "__main__":
    main()
