//! Splits the text of an array, as `array_out` writes it.

use std::borrow::Cow;

/// False for an array of several dimensions, or one that does not count from 1 and so starts with its bounds.
pub(super) fn is_list(text: &[u8]) -> bool {
    text.starts_with(b"{") && !text.starts_with(b"{{")
}

/// The elements of a list, with `None` for NULL. `None` as a whole if the text is not that of a list.
pub(super) fn elements(text: &[u8], delimiter: u8) -> Option<Vec<Option<Cow<'_, [u8]>>>> {
    let mut rest = text.strip_prefix(b"{")?.strip_suffix(b"}")?;
    let mut elements = Vec::new();
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(b"\"") {
            let (mut element, mut bytes) = (Vec::new(), quoted.iter());
            loop {
                match *bytes.next()? {
                    b'"' => break,
                    b'\\' => element.push(*bytes.next()?),
                    byte => element.push(byte),
                }
            }
            elements.push(Some(Cow::Owned(element)));
            rest = bytes.as_slice();
        } else {
            let bare = rest.split_off(..rest.iter().position(|&byte| byte == delimiter).unwrap_or(rest.len()))?;
            elements.push((bare != b"NULL").then_some(Cow::Borrowed(bare)));
        }
        rest = if rest.is_empty() { rest } else { rest.strip_prefix(&[delimiter])? };
    }
    Some(elements)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_tell_text_from_null_and_from_structure() {
        let found = elements(br#"{NULL,"NULL","","a\"b\\",c d,"{x,y}"}"#, b',').unwrap();
        let found: Vec<_> =
            found.iter().map(|text| text.as_deref().map(|text| str::from_utf8(text).unwrap())).collect();
        assert_eq!(found, [None, Some("NULL"), Some(""), Some("a\"b\\"), Some("c d"), Some("{x,y}")]);
        assert_eq!(elements(b"{}", b','), Some(vec![]));
        assert_eq!(elements(b"{(1,1),(0,0);(2,2),(0,0)}", b';').unwrap().len(), 2);
        assert_eq!(elements(br#"{"open}"#, b','), None);
    }
}
