"""From records to tables, figures and a report. Imports no torch.

The way leads through reading/, selection/, prose/, tables/, rendering/, figures/ and report/, and each of these imports
only those before it. collect.py walks it for the command, dataframes.py for Python, and advice.py for `advise`.
"""
