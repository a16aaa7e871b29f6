"""The referee: three tables (`rules`, `quirks`, `limits`) and one list (`checks`). NumPy only.

Nothing here runs a program. The engine does that, behind `evidence.Runs` and `Case.audit`.
"""
