"""Shows the user what a run did, and changes nothing.

A report is a plain dict, which the command line stores as report.json and `report` builds from a live pruner.
`findings` turns it into tables and sentences, `plots` into figures, and `page` puts both into one HTML file.
`compare` runs two models side by side, and `labels` counts their hits by class.
`memory` stands alone, behind `pk.memory`.
"""
