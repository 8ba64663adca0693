import tseslint from 'typescript-eslint';

const markup = 'innerHTML|outerHTML|insertAdjacentHTML|dangerouslySetInnerHTML|srcdoc|srcDoc';
const message = 'Text from a sandbox is only ever rendered as text.';

export default tseslint.config(...tseslint.configs.strict, {
  rules: {
    eqeqeq: 'error',
    'no-restricted-syntax': [
      'error',
      { selector: `Identifier[name=/^(${markup})$/]`, message },
      { selector: `JSXIdentifier[name=/^(${markup})$/]`, message },
    ],
  },
});
