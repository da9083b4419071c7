"""The run folder: what may be reused, studies, tables, the report, and Papermill."""
