"""The referee: three tables (`ir.rules`, `quirks`, `limits`) and one list (`checks`). NumPy only.

Nothing here runs a backend. The engine does that, behind `evidence.Runs` and `Case.audit`.
"""
