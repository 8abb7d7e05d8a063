"""Running the code blocks of the README and the docs."""
