"""One module for each command: resolve its options, call the other packages, and print."""
