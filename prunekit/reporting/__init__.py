"""Shows the user what a run did, and changes nothing.

A report is a plain dict, which the command line stores as report.json and `report` builds from a live pruner.
`comparison` turns it into a table and sentences, `plots` into figures, and `page` puts both into one HTML file.
`memory` stands alone, behind `pk.memory`.
"""
