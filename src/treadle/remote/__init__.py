"""Runs at an fsspec URL. Training uses a local folder, of which a thread keeps a copy there.

The copy is three flat folders. No object in `files` or `manifests` is ever written twice:

    writers/WRITER            one for each process that has taken the run. The last name is the run's writer
    files/WRITER-N-NAME       a file of the run, or a piece of one that grows
    manifests/WRITER-N.json   the whole folder at one moment, written after its files. The last name is the run

So a writer that was displaced can only add objects that sort before those of its successor.
"""
