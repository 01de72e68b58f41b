"""Tables for the terminal. Names and reasons go in as `Text`, so that none is read as markup."""
