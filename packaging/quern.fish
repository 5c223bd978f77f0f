complete -c quern -f -n __fish_use_subcommand -a "(quern --help | sed -n 's/^  \([a-z]*\)  .*/\1/p')"
complete -c quern -n 'string match -q -- "-*" (commandline -ct)' \
    -a "(quern (commandline -opc)[2] --help 2>/dev/null | grep '^  -' | grep -oE ' --?[a-z][a-z0-9-]*' | string trim)"
