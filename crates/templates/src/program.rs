//! One compiled expression or template.

use std::{collections::BTreeMap, error::Error as _, fmt, sync::Arc};

use minijinja::{
    AutoEscape, Error, ErrorKind, Value,
    machinery::{self, CodeGenerator, Instruction, Instructions, Token},
};

use crate::{
    RuleContext, RuleError,
    builtins::Skip,
    environment::{self, ENVIRONMENT, NULL_SAFE_FILTER_NAMES},
    escape_context::{self, OutputFormat},
    memory_limit::{BASE_FUEL, lock_if_large},
    operators::{
        ARITHMETIC_OPERANDS_FILTER, CHAINED_COMPARISON_FILTER, CONCAT_OPERANDS_FILTER,
        NO_FOLD_FILTER,
    },
    output::{self, ESCAPE_FILTER, EscapeMode},
    rule_context::RuleDependencies,
    rule_kind::EXPRESSION_NAME,
    unreadable_body::UnreadableBodyError,
};
use hookrelay_model::{ValidationError, text::find_confusable_hint};

const MAX_SOURCE_BYTES: usize = 64 << 10;
// minijinja recurses on chains such as `a + b + c`, on `elif`s and into nested values. Its own
// nesting limit covers none of these.
const MAX_TOKENS: usize = 4000;
const MAX_TOKENS_PER_TAG: usize = 500;
const MAX_ELIFS: usize = 100;
/// minijinja's own bracket limit is high enough to overflow the stack of a debug build.
const MAX_BRACKET_DEPTH: usize = 32;
/// The output limit is this many bytes plus twice the payload size.
const BASE_OUTPUT_LIMIT_BYTES: usize = 1 << 20;
/// Bypasses minijinja's lookup cache for filters and tests.
const NO_CACHE_SLOT: u8 = u8::MAX;

self_cell::self_cell!(
    struct Code {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
);

#[derive(Clone)]
pub(crate) struct Program {
    /// The rule's key in the configuration.
    pub config_key: &'static str,
    format: Option<OutputFormat>,
    code: Arc<Code>,
    dependencies: Arc<RuleDependencies>,
}

impl Program {
    /// Compiles `source` as a template if `format` is set, otherwise as an expression.
    pub fn compile(
        config_key: &'static str,
        source: &str,
        format: Option<OutputFormat>,
    ) -> Result<Self, ValidationError> {
        let mut dependencies = RuleDependencies::default();
        let code = preprocess_source(source, format.is_none()).and_then(|source| {
            Code::try_new(source, |source| {
                let mut code = generate_instructions(source, format.is_none())
                    .map_err(|error| to_syntax_error(&error, source))?;
                dependencies = environment::validate_instructions(&code)?;
                let escape_modes = escape_context::compute_escape_modes(
                    &code,
                    format.unwrap_or(OutputFormat::Text),
                )?;
                patch_instructions(&mut code, &escape_modes);
                Ok(code)
            })
        });
        let code = Arc::new(code.map_err(|error| error.prepend_path(config_key))?);
        Ok(Self { config_key, format, code, dependencies: Arc::new(dependencies) })
    }

    pub fn reads_description_body(&self) -> bool {
        self.dependencies.event_fields.contains(&"body")
    }

    /// Evaluates an expression.
    pub fn evaluate(&self, rule_context: &RuleContext) -> Result<Value, RuleError> {
        let value = self
            .run_instructions(rule_context, &mut String::new())
            .map_err(|error| self.to_rule_error(&error))?;
        Ok(value.unwrap_or_default())
    }

    /// Renders a template. Returns `None` if it called `skip()`.
    pub fn render(&self, rule_context: &RuleContext) -> Result<Option<String>, RuleError> {
        let mut text = String::with_capacity(128);
        match self.run_instructions(rule_context, &mut text) {
            Err(error) if error.source().is_some_and(|source| source.is::<Skip>()) => Ok(None),
            Err(error) => Err(self.to_rule_error(&error)),
            Ok(_) if text.len() > BASE_OUTPUT_LIMIT_BYTES + 2 * rule_context.payload.body.len() => {
                Err(self.to_rule_error(&ErrorKind::OutOfFuel.into()))
            }
            Ok(_) => Ok(Some(text)),
        }
    }

    pub fn build_error(&self, message: impl Into<String>) -> RuleError {
        RuleError {
            config_key: self.config_key,
            message: message.into(),
            is_caused_by_unreadable_body: false,
        }
    }

    fn run_instructions(
        &self,
        rule_context: &RuleContext,
        output_text: &mut String,
    ) -> Result<Option<Value>, Error> {
        let auto_escape = match self.format {
            Some(OutputFormat::Markdown) => output::MARKDOWN_AUTO_ESCAPE,
            Some(OutputFormat::Json) => output::JSON_AUTO_ESCAPE,
            _ => AutoEscape::None,
        };
        // Fuel scales with the payload size, so that the whole payload can always be output.
        let extra_fuel = rule_context.payload.body.len() as u64 / 8;
        let extended_env = (extra_fuel > BASE_FUEL / 10).then(|| {
            let mut env = ENVIRONMENT.clone();
            env.set_fuel(Some(BASE_FUEL + extra_fuel));
            env
        });
        let blocks = BTreeMap::new();
        let _guard = lock_if_large(rule_context.payload.body.len());
        let (value, _) = machinery::eval(
            extended_env.as_ref().unwrap_or(&ENVIRONMENT),
            self.code.borrow_dependent(),
            rule_context.build_variables(
                &self.dependencies,
                self.format == Some(OutputFormat::Markdown),
                self.format.is_none(),
            ),
            &blocks,
            &mut machinery::make_string_output(output_text),
            auto_escape,
        )?;
        Ok(value)
    }

    fn to_rule_error(&self, error: &Error) -> RuleError {
        match error.kind() {
            ErrorKind::OutOfFuel => self.build_error(
                "the rule exceeds the execution or output limit: loop over fewer items, as \
                     in `items[:20]`, or use `| truncate`",
            ),
            _ => RuleError {
                is_caused_by_unreadable_body: error
                    .source()
                    .is_some_and(|source| source.is::<UnreadableBodyError>()),
                ..self.build_error(describe_error(error))
            },
        }
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.config_key)
    }
}

fn describe_error(error: &Error) -> String {
    let detail = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.line() {
        Some(line @ 2..) => format!("{detail} (on line {line} of the rule)"),
        _ => detail,
    }
}

fn to_syntax_error(error: &Error, source: &str) -> ValidationError {
    let source_from_error = error.range().and_then(|range| source.get(range.start..));
    let nearby_text: String = source_from_error.unwrap_or_default().chars().take(2).collect();
    let hint = find_confusable_hint(&nearby_text)
        .unwrap_or("close every tag, quote and bracket, and write `==`, `and`, `or` and `not`");
    ValidationError::new(format!("syntax error: {}", describe_error(error))).with_hint(hint)
}

/// Checks the size limits of `source`, and inserts [`NO_FOLD_FILTER`] before each comparison.
fn preprocess_source(source: &str, is_expression: bool) -> Result<String, ValidationError> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(ValidationError::new("the template or expression is longer than 64 KiB"));
    }
    if is_expression && source.trim_start().starts_with("{{") {
        return Err(ValidationError::new("this is an expression, not a template")
            .with_hint("omit `{{` and `}}`"));
    }
    let mut processed_source = String::new();
    let (mut copied_len, mut tag_token_count, mut elif_count, mut bracket_depth) =
        (0, 0, 0, 0_usize);
    let tokens = machinery::tokenize(source, is_expression, Default::default());
    for (token_index, token) in tokens.enumerate() {
        let (token, span) = token.map_err(|error| to_syntax_error(&error, source))?;
        tag_token_count = if matches!(token, Token::VariableStart | Token::BlockStart) {
            0
        } else {
            tag_token_count + 1
        };
        elif_count += usize::from(matches!(token, Token::Ident("elif")));
        if token_index >= MAX_TOKENS
            || tag_token_count > MAX_TOKENS_PER_TAG
            || elif_count > MAX_ELIFS
        {
            return Err(ValidationError::new("the template or expression is too long").with_hint(
                format!(
                    "use at most {MAX_TOKENS} tokens, {MAX_TOKENS_PER_TAG} in one tag, and \
                     {MAX_ELIFS} `elif`s"
                ),
            ));
        }
        bracket_depth = match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => bracket_depth + 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                bracket_depth.saturating_sub(1)
            }
            _ => bracket_depth,
        };
        if bracket_depth > MAX_BRACKET_DEPTH {
            return Err(ValidationError::new(format!(
                "brackets are nested more than {MAX_BRACKET_DEPTH} deep"
            )));
        }
        if matches!(token, Token::Eq | Token::Ne | Token::Lt | Token::Lte | Token::Gt | Token::Gte)
        {
            let offset = span.start_offset as usize;
            processed_source.extend([
                source.get(copied_len..offset).unwrap_or_default(),
                "|",
                NO_FOLD_FILTER,
                " ",
            ]);
            copied_len = offset;
        }
    }
    Ok(processed_source + source.get(copied_len..).unwrap_or_default())
}

fn generate_instructions(source: &str, is_expression: bool) -> Result<Instructions<'_>, Error> {
    let name = if is_expression { EXPRESSION_NAME } else { "<template>" };
    let mut generator = CodeGenerator::new(name, source);
    if is_expression {
        generator.compile_expr(&machinery::parse_expr(source)?);
    } else {
        generator.compile_stmt(&machinery::parse(source, name, Default::default())?);
    }
    Ok(generator.finish().0)
}

/// Replaces minijinja's operators, filters and output with hookrelay's. A replacement of several
/// instructions is appended and reached by a jump, so that existing jump targets stay valid.
fn patch_instructions(code: &mut Instructions, escape_modes: &BTreeMap<u32, EscapeMode>) {
    use Instruction::{ApplyFilter, DupTop, Emit, Jump, JumpIfFalse, LoadConst, UnpackList};
    let end_index = code.add(Jump(u32::MAX));
    for index in 0..end_index {
        let Some(instruction) = code.get(index).cloned() else { break };
        let build_operand_check = |filter| {
            let filter_instruction = ApplyFilter(filter, Some(2), NO_CACHE_SLOT);
            vec![
                filter_instruction,
                DupTop,
                JumpIfFalse(index + 1),
                UnpackList(2),
                instruction.clone(),
            ]
        };
        let build_test_instructions =
            |name| vec![Instruction::PerformTest(name, Some(2), NO_CACHE_SLOT)];
        let replacement = match &instruction {
            Instruction::Eq => build_test_instructions("=="),
            Instruction::Ne => build_test_instructions("!="),
            Instruction::Lt => build_test_instructions("<"),
            Instruction::Lte => build_test_instructions("<="),
            Instruction::Gt => build_test_instructions(">"),
            Instruction::Gte => build_test_instructions(">="),
            Instruction::In if is_not_in(code, index) => {
                [build_test_instructions("notin"), vec![Jump(index + 2)]].concat()
            }
            Instruction::In => build_test_instructions("in"),
            Instruction::CompareAndPreserve(operator) => vec![
                LoadConst(operator_to_test_name(&format!("{operator:?}")).into()),
                ApplyFilter(CHAINED_COMPARISON_FILTER, Some(3), NO_CACHE_SLOT),
                UnpackList(2),
            ],
            Instruction::Add
            | Instruction::Sub
            | Instruction::Mul
            | Instruction::Div
            | Instruction::IntDiv
            | Instruction::Rem
            | Instruction::Pow => build_operand_check(ARITHMETIC_OPERANDS_FILTER),
            Instruction::StringConcat => build_operand_check(CONCAT_OPERANDS_FILTER),
            ApplyFilter(NO_FOLD_FILTER, ..) => vec![Jump(index + 1)],
            ApplyFilter(name, argument_count, slot) => match NULL_SAFE_FILTER_NAMES.get(name) {
                Some(null_safe_name) => vec![ApplyFilter(null_safe_name, *argument_count, *slot)],
                None => continue,
            },
            Emit => match escape_modes.get(&index) {
                None | Some(EscapeMode::Prose) => continue,
                Some(escape_mode) => vec![
                    LoadConst(Value::from(*escape_mode as usize)),
                    ApplyFilter(ESCAPE_FILTER, Some(2), NO_CACHE_SLOT),
                    Emit,
                ],
            },
            _ => continue,
        };
        replace_instruction(code, index, replacement);
    }
}

fn replace_instruction<'a>(
    code: &mut Instructions<'a>,
    index: u32,
    mut replacement: Vec<Instruction<'a>>,
) {
    let line = code.get_line(index).and_then(|line| line.try_into().ok()).unwrap_or(0);
    if replacement.len() > 1 {
        replacement.push(Instruction::Jump(index + 1));
        let indexes =
            replacement.drain(..).map(|instruction| code.add_with_line(instruction, line));
        let first_index = indexes.min().unwrap_or(index + 1);
        replacement.push(Instruction::Jump(first_index));
    }
    if let (Some(slot), Some(instruction)) = (code.get_mut(index), replacement.pop()) {
        *slot = instruction;
    }
}

/// `a not in b` and `not (a in b)` compile to the same two instructions, but these share a span
/// only in the first form.
fn is_not_in(code: &Instructions, index: u32) -> bool {
    matches!(code.get(index + 1), Some(Instruction::Not))
        && code.get_span(index) == code.get_span(index + 1)
}

/// Maps the `Debug` name of a comparison operator to a test name (`Lte` to `le`). minijinja does
/// not export the operator type.
fn operator_to_test_name(operator: &str) -> String {
    operator.to_lowercase().replace("te", "e")
}
