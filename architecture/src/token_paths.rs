//! Finds paths in the arguments of macros and attributes, which `syn` leaves unparsed.

use proc_macro2::{Spacing, TokenStream, TokenTree};

pub fn find_paths(tokens: TokenStream) -> Vec<Vec<String>> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut paths = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let (preceding_tokens, following_tokens) = (&tokens[..index], &tokens[index + 1..]);
        match token {
            TokenTree::Group(group) => paths.extend(find_paths(group.stream())),
            TokenTree::Ident(name)
                if name == "crate" || starts_path(preceding_tokens, following_tokens) =>
            {
                paths.push(read_path(name.to_string(), following_tokens));
            }
            _ => {}
        }
    }
    paths
}

/// Finds the paths that are written as strings, as in `#[serde(with = "crate::time")]`.
pub fn find_quoted_paths(tokens: TokenStream) -> Vec<Vec<String>> {
    let literals = tokens.into_iter().filter(|token| matches!(token, TokenTree::Literal(_)));
    literals
        .filter_map(|literal| syn::parse2::<syn::LitStr>(literal.into()).ok()?.parse().ok())
        .flat_map(find_paths)
        .filter(|path| path.len() > 1)
        .collect()
}

/// Whether the identifier between `preceding_tokens` and `following_tokens` is the first segment of
/// a path, as opposed to a later segment, a field, a method or a macro variable.
fn starts_path(preceding_tokens: &[TokenTree], following_tokens: &[TokenTree]) -> bool {
    let is_continuation = match preceding_tokens {
        [.., first, second] if is_path_separator(first, second) => true,
        [.., first, second] if is_punct(first, '.') && is_punct(second, '.') => false,
        [.., previous] => is_punct(previous, '.') || is_punct(previous, '$'),
        [] => false,
    };
    let is_field_name = matches!(following_tokens, [first, second, ..] if is_punct(first, ':') && !is_path_separator(first, second));
    !is_continuation && !is_field_name
}

fn read_path(first_segment: String, mut remaining_tokens: &[TokenTree]) -> Vec<String> {
    let mut path = vec![first_segment];
    while let [first, second, TokenTree::Ident(segment), tail_tokens @ ..] = remaining_tokens
        && is_path_separator(first, second)
    {
        path.push(segment.to_string());
        remaining_tokens = tail_tokens;
    }
    path
}

fn is_path_separator(first: &TokenTree, second: &TokenTree) -> bool {
    let is_joint = matches!(first, TokenTree::Punct(punct) if punct.spacing() == Spacing::Joint);
    is_joint && is_punct(first, ':') && is_punct(second, ':')
}

fn is_punct(token: &TokenTree, expected: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == expected)
}
