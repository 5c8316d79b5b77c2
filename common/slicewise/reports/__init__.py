"""Pictures and offline HTML pages for people to look at."""
