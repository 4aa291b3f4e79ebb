GROUPS = {k: 0 for k in "abcd"}
