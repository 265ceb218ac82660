"""`--report`: one HTML page with the findings, and all tables and figures."""
