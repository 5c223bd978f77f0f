#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/rules.h"

namespace quern::grammar {

/// One way on from free text.
struct Exit {
    Sequence rest;
    /// How `rest` begins, if the text must not run together with that into a stop.
    std::string beginning;
};

/// Any bytes in which none of the `stops` occurs, and then one of the exits. In a stop, a space stands for any white
/// space, or none. `before` is taken to precede the text.
///
/// An exit may begin anywhere. So by the time that a reply has written a stop, it is bound to an exit that begins so.
Sequence free_text(Rules& rules, const std::vector<std::string>& stops, std::vector<Exit> exits,
                   std::string_view before = {});

/// The text of a pattern, with a little white space, or none, for each of its spaces.
Sequence spaced(Rules& rules, std::string_view pattern);

}  // namespace quern::grammar
