# shellcheck shell=bash
# It asks the program, so it knows every flag of every version.
_quern() {
    local word=${COMP_WORDS[COMP_CWORD]} choices
    if ((COMP_CWORD == 1)) && [[ $word != -* ]]; then
        choices=$(quern --help | sed -n 's/^  \([a-z]*\)  .*/\1/p')
    elif [[ $word == -* ]]; then
        choices=$(quern "${COMP_WORDS[1]}" --help 2>/dev/null | grep '^  -' | grep -oE ' --?[a-z][a-z0-9-]*')
    fi
    mapfile -t COMPREPLY < <(compgen -W "${choices-}" -- "$word")
}
complete -o default -F _quern quern
