"""One file for each library, with one subclass of `core.integration.Integration`."""
