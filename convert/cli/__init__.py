"""The command line: from arguments to calls, and from results and errors to messages."""
