name: report
summary: write report.html for runs=DIR; needs no GPU
