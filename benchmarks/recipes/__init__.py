"""The two papers' experiments on their own data sets. See docs/rerunning-the-papers.md."""
