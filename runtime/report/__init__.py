"""The offline HTML pages: a bundle's report and the catalog index. They contain no scripts and make no requests."""
