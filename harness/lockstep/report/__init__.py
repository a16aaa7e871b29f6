"""What people read after a run: the summary, the table, the page, JUnit XML and Markdown."""
