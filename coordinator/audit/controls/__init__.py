"""An auditor's own rules, judged on the runs of an export."""
