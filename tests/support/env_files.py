"""Texts of an EnvironmentFile, and the variables that systemd takes from each."""

ENV_FILES = {
    "plain": ("A=1\nB=two words\nC=", {"A": "1", "B": "two words", "C": ""}),
    "spaces around": ("  A = 1 \t\n\n\tB=\t2", {"A": "1", "B": "2"}),
    "the last wins": ("A=1\nA=2\n", {"A": "2"}),
    "Windows' line ends": ('A=1\r\nB="2"\r\n', {"A": "1", "B": "2"}),
    "comments": ("# A=1\n  ; B=2\nC=3 # part of it\n", {"C": "3 # part of it"}),
    "no export": ("export A=1\nB\nC=3\n", {"C": "3"}),
    "no expansion": ("A=$HOME/x\nB=${A}=~\n", {"A": "$HOME/x", "B": "${A}=~"}),
    "single quotes": ("A=' a\\n\"b '\nB='x\ny'\n", {"A": ' a\\n"b ', "B": "x\ny"}),
    "double quotes": ('A="a \\" \\$ \\\\ \\n"\nB="x\\\ny"\n', {"A": 'a " $ \\ \\n', "B": "xy"}),
    "quotes in a row": ("A='a' \"b\" c'd'\n", {"A": "abc'd'"}),
    "backslashes": ("A=a\\ \nB=x\\\ny\nC=\\\\\\q\n", {"A": "a ", "B": "xy", "C": "\\q"}),
    "an open quote": ('A=1\nB="x\nC=3', {"A": "1", "B": "x\nC=3"}),
}
