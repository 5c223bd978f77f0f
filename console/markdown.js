// Marked only splits the text. The nodes are made here, so a model's HTML stays text and its images are not fetched.

import { button, copy, element } from "./dom.js";

/** @typedef {{type: string, raw: string, text: string, href: string, ordered: boolean, start: number, tokens?: Token[], items: Token[], header: Token[], rows: Token[][]}} Token */

/** @param {Token} token @returns {import("./dom.js").Child[]} */
function inside(token) {
  return token.tokens ? token.tokens.flatMap(nodesOf) : [token.raw];
}

/** @param {Token} token @returns {import("./dom.js").Child[]} */
function nodesOf(token) {
  /** @param {Token[]} cells @param {"th" | "td"} tag */
  const row = (cells, tag) => element("tr", "", ...cells.map((cell) => element(tag, "", ...inside(cell))));
  switch (token.type) {
    case "space":
      return [];
    case "paragraph":
      return [element("p", "", ...inside(token))];
    case "heading":
      return [element("h2", "", ...inside(token))];
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return [element(token.type, "", ...inside(token))];
    case "hr":
    case "br":
      return [element(token.type)];
    case "code":
      return [
        element(
          "div",
          "",
          element("pre", "", token.text),
          button("Copy", () => copy(token.text), "quiet"),
        ),
      ];
    case "codespan":
      return [element("code", "", token.raw.replace(/^`+|`+$/g, ""))];
    case "escape":
      return [token.raw.slice(1)];
    case "list":
      return [
        element(
          token.ordered ? "ol" : "ul",
          token.ordered ? { start: token.start } : "",
          ...token.items.map((item) => element("li", "", ...inside(item))),
        ),
      ];
    case "table":
      return [
        element(
          "div",
          "scroll",
          element("table", "", row(token.header, "th"), ...token.rows.map((cells) => row(cells, "td"))),
        ),
      ];
    case "link":
      return /^https?:\/\//.test(token.href)
        ? [element("a", { href: token.href, target: "_blank", rel: "noreferrer" }, ...inside(token))]
        : [token.raw];
    case "text":
      return inside(token);
    default:
      return [token.raw];
  }
}

/** @param {string} text */
export function markdown(text) {
  /** @type {{lexer: (text: string) => Token[]}} */
  const marked = Reflect.get(window, "marked");
  return marked.lexer(text).flatMap(nodesOf);
}
