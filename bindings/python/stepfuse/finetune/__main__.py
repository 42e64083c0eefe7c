from stepfuse._commands import finetune

finetune()
