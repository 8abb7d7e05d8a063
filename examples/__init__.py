"""Examples. Run each from the root of the checkout, as `python -m examples.NAME`."""
