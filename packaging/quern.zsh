#compdef quern
if ((CURRENT == 2)) && [[ $PREFIX != -* ]]; then
    compadd -- $(quern --help | sed -n 's/^  \([a-z]*\)  .*/\1/p')
elif [[ $PREFIX == -* ]]; then
    compadd -- $(quern $words[2] --help 2>/dev/null | grep '^  -' | grep -oE ' --?[a-z][a-z0-9-]*')
else
    _files
fi
