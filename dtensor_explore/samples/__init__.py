"""Where calls come from: names of ops, OpInfo, sibling overloads and variation."""
