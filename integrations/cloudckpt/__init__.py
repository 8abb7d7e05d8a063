"""Framework adapters. This file is for type checkers and is left out of the wheel."""
