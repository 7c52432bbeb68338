"""The command line: the parser, and the Request that it gives."""
