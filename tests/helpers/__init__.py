"""Models, data sets and servers that the tests share."""
