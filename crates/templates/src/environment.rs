//! The minijinja environment, the allowlist of names that rules may use, and its compile-time
//! validation.

use std::{collections::BTreeMap, sync::LazyLock};

use minijinja::{
    Environment, Error, State, UndefinedBehavior, Value,
    machinery::{Instruction, Instructions},
    value::{Rest, ValueOrKwargs},
};

use crate::{
    builtins, is_absent,
    memory_limit::{BASE_FUEL, check_filter_result},
    operators::{self, NO_FOLD_FILTER},
    output,
    rule_context::{EVENT_FIELDS, RuleDependencies, VARIABLE_NAMES},
    rule_kind::{EXPRESSION_NAME, is_expression},
};
use hookrelay_model::ValidationError;

/// Filters that have their own result for an undefined or null input.
const NULL_HANDLING_FILTERS: &str = "bool d default tojson";
/// Filters that return an undefined or null input unchanged. Jinja would convert it to `0` or
/// `"none"`.
const NULL_PROPAGATING_FILTERS: &str = "abs attr batch capitalize chain count date dictsort first float format \
    fromjson groupby indent int items join last length lines list lower map max min money reject \
    rejectattr replace reverse round safe select selectattr slice sort split string sum title \
    trim truncate unique upper urlencode zip";
const ALLOWED_TESTS: &str = "boolean defined divisibleby endingwith eq equalto even false float ge \
    greaterthan gt in int integer iterable le lessthan lower lt mapping ne none number odd sameas \
    sequence startingwith string true undefined upper";
const ALLOWED_FUNCTIONS: [&str; 2] = ["dict", "range"];
/// minijinja compares and drops nested values recursively, and each list or map that a rule builds
/// may wrap the previous one.
const MAX_CONTAINERS: usize = 200;
/// The flag of `PushLoop` for `{% for … recursive %}`.
const RECURSIVE_LOOP_FLAG: u8 = 2;

/// Maps each of [`NULL_PROPAGATING_FILTERS`] to the name of its null-safe wrapper.
pub(crate) static NULL_SAFE_FILTER_NAMES: LazyLock<BTreeMap<&str, String>> = LazyLock::new(|| {
    NULL_PROPAGATING_FILTERS.split(' ').map(|name| (name, format!("{name}?"))).collect()
});

pub(crate) static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut env = Environment::new();
    env.set_undefined_behavior(UndefinedBehavior::Chainable);
    // Debug information would put payload values into errors.
    env.set_debug(false);
    env.set_fuel(Some(BASE_FUEL));
    builtins::register_builtins(&mut env);
    operators::register_operators(&mut env);
    output::register_formatter(&mut env);
    for (name, null_safe_name) in NULL_SAFE_FILTER_NAMES.iter() {
        env.add_filter(null_safe_name.as_str(), |state: &mut State, args: Rest<ValueOrKwargs>| {
            apply_null_safe_filter(state, name, &args.into_values())
        });
    }
    env
});

fn apply_null_safe_filter(
    state: &mut State,
    filter_name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let Some(input) = args.first() else { return Ok(Value::UNDEFINED) };
    let has_fallback = matches!(filter_name, "int" | "float") && args.len() > 1;
    if is_absent(input) && !has_fallback {
        return Ok(input.clone());
    }
    check_filter_result(state, filter_name, args)?;
    // As with `~`, a key with an absent part is undefined.
    let has_absent_part = match filter_name {
        "format" if is_expression(state) => args.iter().any(is_absent),
        "join" if is_expression(state) => input.try_iter()?.any(|part| is_absent(&part)),
        _ => false,
    };
    if has_absent_part { Ok(Value::UNDEFINED) } else { state.apply_filter(filter_name, args) }
}

/// Rejects names and features that would fail at run time, and returns the parts of the rule context that
/// the rule reads.
pub(crate) fn validate_instructions(
    code: &Instructions,
) -> Result<RuleDependencies, ValidationError> {
    let instructions: Vec<_> = (0..).map_while(|index| code.get(index)).collect();
    let stored_names = instructions.iter().filter_map(|instruction| match instruction {
        Instruction::StoreLocal(name) => Some(*name),
        _ => None,
    });
    let local_names: Vec<_> = stored_names.collect();
    let is_template = code.name() != EXPRESSION_NAME;
    let is_local = |name: &str| local_names.contains(&name) || is_template && name == "loop";
    if instructions.iter().filter(|instruction| builds_container(instruction)).count()
        > MAX_CONTAINERS
    {
        return Err(ValidationError::new(format!(
            "the template or expression builds more than {MAX_CONTAINERS} lists, tables or sums"
        )));
    }
    let mut dependencies = RuleDependencies::default();
    for (index, instruction) in instructions.iter().enumerate() {
        match instruction {
            Instruction::Lookup("headers") => dependencies.reads_headers = true,
            Instruction::Lookup("query") => dependencies.reads_query = true,
            Instruction::Lookup("event") => match instructions.get(index + 1) {
                Some(Instruction::GetAttr(name)) if !is_local("event") => {
                    dependencies.event_fields.push(require_known_name(
                        "event field",
                        name,
                        EVENT_FIELDS,
                    )?);
                }
                _ => dependencies.event_fields.extend(EVENT_FIELDS),
            },
            Instruction::Lookup("null" | "nil") => {
                return Err(
                    ValidationError::new("null is written `none` here").with_hint("use `is none`")
                );
            }
            Instruction::Lookup(name) if !is_local(name) => {
                require_known_name("variable", name, VARIABLE_NAMES)?;
            }
            Instruction::ApplyFilter(name, ..) if *name != NO_FOLD_FILTER => {
                require_known_name(
                    "filter",
                    name,
                    NULL_PROPAGATING_FILTERS.split(' ').chain(NULL_HANDLING_FILTERS.split(' ')),
                )?;
            }
            Instruction::PerformTest(name, ..) => {
                require_known_name("test", name, ALLOWED_TESTS.split(' '))?;
            }
            Instruction::CallFunction(name, _) => {
                let skip_function_name = is_template.then_some("skip");
                require_known_name(
                    "function",
                    name,
                    ALLOWED_FUNCTIONS.into_iter().chain(skip_function_name),
                )?;
            }
            Instruction::CallMethod(name, _) if !matches!(*name, "cycle" | "changed") => {
                return Err(ValidationError::new(format!(
                    "values have no methods such as `.{name}()`"
                ))
                .with_hint(
                    r#"use a filter or a test, as in `| lower` or `is startingwith("a")`"#,
                ));
            }
            Instruction::Include(_)
            | Instruction::LoadBlocks
            | Instruction::CallBlock(_)
            | Instruction::FastSuper
            | Instruction::PushAutoEscape => {
                return Err(build_unsupported_feature_error(
                    "`include`, `import`, `extends`, `block` and `autoescape`",
                ));
            }
            // These would let a template nest values without limit and overflow the stack.
            Instruction::BuildMacro(..) | Instruction::SetAttr(_) => {
                return Err(build_unsupported_feature_error("macros and namespaces"));
            }
            Instruction::PushLoop(flags) if flags & RECURSIVE_LOOP_FLAG != 0 => {
                return Err(build_unsupported_feature_error("recursive loops"));
            }
            _ => {}
        }
    }
    dependencies.event_fields.sort_unstable();
    dependencies.event_fields.dedup();
    Ok(dependencies)
}

fn builds_container(instruction: &Instruction) -> bool {
    use Instruction::{Add, ApplyFilter, BuildKwargs, BuildList, BuildMap, BuildTuple, Mul, Slice};
    const WRAPPING_FILTERS: &str = "batch chain dictsort groupby items map reverse slice zip";
    match instruction {
        ApplyFilter(name, ..) => WRAPPING_FILTERS.split(' ').any(|filter| filter == *name),
        BuildList(_) | BuildTuple(_) | BuildMap(_) | BuildKwargs(_) | Slice | Add | Mul => true,
        _ => false,
    }
}

fn build_unsupported_feature_error(features: &str) -> ValidationError {
    ValidationError::new(format!("{features} are not available"))
        .with_hint("use `set`, `if`, `for` and filters")
}

fn require_known_name(
    noun: &str,
    name: &str,
    known_names: impl IntoIterator<Item = &'static str> + Clone,
) -> Result<&'static str, ValidationError> {
    let matching_name = known_names.clone().into_iter().find(|candidate| *candidate == name);
    matching_name.ok_or_else(|| ValidationError::unknown_name(noun, name, known_names))
}
